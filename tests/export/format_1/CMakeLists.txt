# Builds the targets first (shared) and first_static. Use it alone or through add_subdirectory.
cmake_minimum_required(VERSION 3.18)
project(first LANGUAGES C)

set(FIRST_CAPACITY "" CACHE STRING "How many kernels the registry can hold. By default, 18.")
set(FIRST_ISA "" CACHE STRING "One of: sse2, neon. By default, the first that suits the target.")

set(isa "${FIRST_ISA}")
if(NOT isa AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(isa sse2)
endif()
if(NOT isa AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(isa neon)
endif()

if(isa STREQUAL "sse2")
  set(kernel_flags )
  set(kernels
    sse2/kernel0.c
    sse2/kernel1.c
  )
elseif(isa STREQUAL "neon")
  set(kernel_flags )
  set(kernels
    neon/kernel0.c
    neon/kernel1.c
  )
else()
  message(FATAL_ERROR "The bundle has sources for sse2, neon, "
    "and none for '${isa}' on ${CMAKE_SYSTEM_PROCESSOR}. Export it again with another isa.")
endif()

add_library(first_objects OBJECT ${isa}/fusions.c ${kernels})
set_target_properties(first_objects PROPERTIES
  C_STANDARD 11 C_EXTENSIONS ON C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
if(NOT FIRST_CAPACITY STREQUAL "")
  target_compile_definitions(first_objects PRIVATE FIRST_CAPACITY=${FIRST_CAPACITY})
endif()
# The results depend on these flags.
target_compile_options(first_objects PRIVATE
  -O2 -fwrapv -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
if(kernels)
  set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${kernel_flags}")
endif()

add_library(first SHARED $<TARGET_OBJECTS:first_objects>)
add_library(first_static STATIC $<TARGET_OBJECTS:first_objects>)
set_target_properties(first_static PROPERTIES OUTPUT_NAME first)
foreach(target first first_static)
  target_include_directories(${target} INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(${target} PUBLIC m)
endforeach()

# What fuser.load reads: the manifest, the instruction set, the library, and their checksums.
set_target_properties(first PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
configure_file(manifest.json manifest.json COPYONLY)
file(CONFIGURE OUTPUT isa.txt CONTENT "${isa}\n")
add_custom_command(OUTPUT checksums.txt
  COMMAND "${CMAKE_COMMAND}" -E sha256sum manifest.json isa.txt libfirst.so > checksums.txt
  DEPENDS first manifest.json "${CMAKE_CURRENT_BINARY_DIR}/isa.txt"
  VERBATIM)
add_custom_target(first_checksums ALL DEPENDS checksums.txt)
