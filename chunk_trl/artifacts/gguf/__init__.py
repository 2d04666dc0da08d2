"""A GGUF file for llama.cpp, Ollama and LM Studio, made by llama.cpp's own tools and checked in its server."""
