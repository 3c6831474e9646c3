from fundusflow.cli.main import main

main()
