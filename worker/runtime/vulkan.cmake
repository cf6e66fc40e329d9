# Lets llama.cpp's Vulkan backend compile with older Vulkan headers, such as Debian 12's.
set(LOCALAI_VULKAN_DECLARATIONS ${CMAKE_CURRENT_LIST_DIR}/vulkan-layer-settings.h)
function(localai_vulkan)
  set_source_files_properties(${CMAKE_SOURCE_DIR}/ggml/src/ggml-vulkan/ggml-vulkan.cpp TARGET_DIRECTORY ggml-vulkan
    PROPERTIES COMPILE_OPTIONS "-include;${LOCALAI_VULKAN_DECLARATIONS}")
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL localai_vulkan)
