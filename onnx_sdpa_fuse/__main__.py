from onnx_sdpa_fuse.cli import main

raise SystemExit(main())
