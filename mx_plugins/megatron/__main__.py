from mx_plugins.megatron.launch import get_args, main

if __name__ == "__main__":
    main(get_args())
