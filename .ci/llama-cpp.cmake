# llama-cpp-python forces this on in the cache. Its bindings never load that library, which takes
# half of the build's time.
set(LLAMA_BUILD_COMMON OFF)

# The arithmetic is in ggml, which keeps -O3. This library compiles in about 40% less time at -O1.
if(PROJECT_NAME STREQUAL "llama.cpp" AND NOT MSVC)
    cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
endif()
