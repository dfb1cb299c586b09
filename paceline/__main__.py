from paceline.server.cli import main

main()
