"""`torchrun -m mx_plugins.testing.megatron ...` is `torchrun -m mx_plugins.megatron ...`, and also runs on a CPU."""

from mx_plugins.megatron.launch import get_args, main

if __name__ == "__main__":
    main(get_args())
