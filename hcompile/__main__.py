from hcompile.cli import main

main()
