from latentserve.cli.main import main

raise SystemExit(main())
