cmake_minimum_required(VERSION 3.18)
project(example LANGUAGES C)

find_package(Threads REQUIRED)
add_subdirectory(bundle)
add_executable(main main.c)
target_link_libraries(main PRIVATE fused_static Threads::Threads)
