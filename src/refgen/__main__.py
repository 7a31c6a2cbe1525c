from refgen.cli.main import main

raise SystemExit(main())
