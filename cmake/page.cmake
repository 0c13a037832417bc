# Joins src/server/page into one HTML document, and compiles that into the library as PAGE_HTML.

set(page_folder ${PROJECT_SOURCE_DIR}/src/server/page)
file(GLOB page_files CONFIGURE_DEPENDS ${page_folder}/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})

# Appends a module to page_script, after those that it imports, and without imports and exports.
function(page_add_module name)
    list(APPEND page_modules ${name})
    file(READ ${page_folder}/${name} source)
    string(REGEX MATCHALL "from \"\\./[a-z_]+\\.js" imports "${source}")
    list(TRANSFORM imports REPLACE ".*/" "")
    foreach(import ${imports})
        if(NOT import IN_LIST page_modules)
            page_add_module(${import})
        endif()
    endforeach()
    string(REGEX REPLACE "\nimport [^;]*;" "" source "${source}")
    string(REPLACE "\nexport " "\n" source "${source}")
    set(page_script "${page_script}\n${source}" PARENT_SCOPE)
    set(page_modules ${page_modules} PARENT_SCOPE)
endfunction()

# How a Content-Security-Policy names an inline text: by its SHA-256, in base 64.
function(page_hash text result)
    set(alphabet "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
    string(SHA256 hex "${text}")
    set(digits "")
    # Three hexadecimal digits make two of base 64. Of the 44, the last is padding.
    foreach(start RANGE 0 63 3)
        string(SUBSTRING "${hex}00" ${start} 3 group)
        foreach(shift 6 0)
            math(EXPR value "(0x${group} >> ${shift}) & 63")
            string(SUBSTRING ${alphabet} ${value} 1 digit)
            string(APPEND digits ${digit})
        endforeach()
    endforeach()
    string(SUBSTRING ${digits} 0 43 digits)
    set(${result} "'sha256-${digits}='" PARENT_SCOPE)
endfunction()

function(page_join result)
    page_add_module(main.js)
    file(READ ${page_folder}/page.css style)
    page_hash("${page_script}" script_hash)
    page_hash("${style}" style_hash)
    string(JOIN "; " policy
        "default-src 'none'" "script-src ${script_hash}" "style-src ${style_hash}"
        "connect-src 'self'" "img-src data:" "base-uri 'none'" "form-action 'none'"
        "require-trusted-types-for 'script'" "trusted-types 'none'")

    file(READ ${page_folder}/index.html page)
    string(REPLACE "@POLICY@" "${policy}" page "${page}")
    string(REPLACE [[<link rel="stylesheet" href="page.css">]] "<style>${style}</style>"
        page "${page}")
    string(REPLACE [[ src="main.js">]] ">${page_script}" page "${page}")
    set(${result} "${page}" PARENT_SCOPE)
endfunction()

page_join(page_html)
embed_text(PAGE_HTML server/page/page.h "${page_html}")
