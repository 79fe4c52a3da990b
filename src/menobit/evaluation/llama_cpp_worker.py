"""A script that serves llama.cpp's logits: see llama_cpp_process.py. It does not import torch.

It reads pickled `(ids, start)` requests from standard input, and writes pickled arrays.
"""

import os
import pickle
import sys

import llama_cpp
import numpy as np


def serve_logits(path: str, context_length: int, thread_count: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # llama.cpp may print
    llama_cpp.llama_backend_init()
    model_options = llama_cpp.llama_model_default_params()
    model_options.n_gpu_layers = 0
    if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(path), model_options)):
        sys.exit("error: the model cannot be loaded")
    options = llama_cpp.llama_context_default_params()
    options.n_ctx = options.n_batch = context_length
    options.n_threads = options.n_threads_batch = thread_count
    if not (context := llama_cpp.llama_init_from_model(model, options)):
        sys.exit(f"error: a context of {context_length} tokens cannot be created")
    vocabulary = llama_cpp.llama_model_get_vocab(model)
    vocabulary_size = llama_cpp.llama_vocab_n_tokens(vocabulary)
    batch = llama_cpp.llama_batch_init(context_length, 0, 1)
    while True:  # until the parent kills it, or its exit closes the pipe
        ids, start = pickle.load(sys.stdin.buffer)
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index], batch.logits[index] = token, start + index, True
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if status := llama_cpp.llama_decode(context, batch):
            sys.exit(f"error: llama_decode returned {status}")
        shape = len(ids), vocabulary_size
        pickle.dump(np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape), replies)
        replies.flush()


if __name__ == "__main__":
    serve_logits(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
