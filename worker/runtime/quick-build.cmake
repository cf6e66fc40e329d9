# Shortens llama.cpp's build without touching its arithmetic: ggml and libllama keep -O3.
function(localai_quick_build)
  if(LOCALAI_NATIVE)
    target_compile_options(ggml-cpu PRIVATE -march=native)
  endif()

  set(glue llama-common server-context llama-server-impl mtmd)
  foreach(target IN LISTS glue ITEMS cpp-httplib)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()

  # These files of the glue run once per token.
  set(hot sampling.cpp speculative.cpp ngram-map.cpp ngram-mod.cpp)
  list(TRANSFORM hot PREPEND ${CMAKE_SOURCE_DIR}/common/)
  set_source_files_properties(${hot} TARGET_DIRECTORY llama-common
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)

  # Most files spend longer on the standard headers than on their own code.
  set(headers algorithm chrono filesystem fstream functional map memory mutex optional random regex set sstream
    string thread unordered_map unordered_set variant vector)
  list(TRANSFORM headers REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
  foreach(target llama llama-common server-context mtmd)
    target_precompile_headers(${target} PRIVATE ${headers})
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL localai_quick_build)
