/* What the parts of the simulated CUDA driver share. ../environment.py sets the variables and builds the library. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CARD_NAME getenv("SIMULATED_GPU_NAME")
#define CARD_MAJOR atoi(getenv("SIMULATED_GPU_MAJOR"))
#define CARD_MULTIPROCESSORS atoi(getenv("SIMULATED_GPU_MULTIPROCESSORS"))
#define CARD_BYTES ((size_t)atoll(getenv("SIMULATED_GPU_BYTES")))
#define CARDS_PER_NODE atoi(getenv("SIMULATED_GPU_COUNT"))
#define REAL_EVERY atoi(getenv("SIMULATED_GPU_ENGINE_RANKS")) /* only the first rank of an engine is real */
#define NODE_FOLDER getenv("SIMULATED_GPU_NODE")       /* has the ledger of this node's device memory */
#define NETWORK_FOLDER getenv("SIMULATED_GPU_NETWORK") /* has the broadcasts between nodes */

extern __thread int current_device;
extern int simulated_capturing;  /* whether a CUDA graph is being captured */
extern long simulated_launches;  /* which tells Python that an operator has left work undone */

int fail(int error);
int physical_device(int device);
void simulated_copy(void *to, const void *from, size_t size);
