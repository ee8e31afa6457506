from fastvar.cli import main

main()
