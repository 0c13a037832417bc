# Compiles a text into the library as the array `name`, which `header` declares. A NUL ends it.
function(embed_text name header text)
    string(HEX "${text}" bytes)
    string(REGEX REPLACE "(..)" "0x\\1,\n" bytes "${bytes}")
    string(TOLOWER ${name}.c file)
    file(CONFIGURE OUTPUT ${file} CONTENT [[
#include "@header@"

const unsigned char @name@[] = {
@bytes@0};
]] @ONLY)
    target_sources(nybble_library PRIVATE ${PROJECT_BINARY_DIR}/${file})
endfunction()

# The same for a file, given by its path under src.
function(embed_file name header path)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${path})
    file(READ ${PROJECT_SOURCE_DIR}/src/${path} text)
    embed_text(${name} ${header} "${text}")
endfunction()
