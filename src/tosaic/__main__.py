"""`python -m tosaic`, the same as the `tosaic` command."""

from tosaic.cli import main

raise SystemExit(main())
