from hycore.cli import main

main()
