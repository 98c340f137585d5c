from trouper.cli.app import main

main()
