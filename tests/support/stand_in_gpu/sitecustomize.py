import stand_in_gpu

stand_in_gpu.install()
