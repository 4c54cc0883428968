from benchmarks.learning.results import Curves, plot, table


def test_the_table_has_students_intervals_and_differences_paired_by_seed(tmp_path):
    def seeds(*scores):
        return [Curves({0: 0.2, 2: score}, [0.1, score], 0.99) for score in scores]

    arms = {"nvfp4": seeds(0.5, 0.6, 0.7), "bf16": seeds(0.6, 0.71, 0.82)}
    # With two degrees of freedom, the margin is 4.303 standard deviations over the root of 3.
    assert list(table(arms))[2].endswith("| 99% | 0.20 | 0.60 ± 0.25 | 0.50, 0.60, 0.70 | -0.11 ± 0.02 |")
    plot(arms, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
