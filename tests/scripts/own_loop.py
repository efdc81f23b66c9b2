from harness import own_loops

own_loops.main()
