from runtrace_sidecar.cli import main

main()
