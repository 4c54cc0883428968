def install(_worker):
    pass
