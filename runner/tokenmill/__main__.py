from tokenmill.cli.app import main

if __name__ == "__main__":  # the workers that `build` spawns import this module too
    main()
