from hybrid_retriever.cli import main

main()
