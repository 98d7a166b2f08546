# An installation works without the kernels, so a compiler that is missing or fails must not end it.
# CMake cannot go on after a target has failed, so the libraries are a build of their own, run from
# here. If it fails, the reason is installed in their place for ops/kernels/cpu/library.py to show.

set(inner "${CMAKE_BINARY_DIR}/kernels")
set(staged "${CMAKE_BINARY_DIR}/staged")
file(REMOVE_RECURSE "${staged}")

function(give_up reason)
  message(WARNING "Fluxlet will run on plain XLA, without its CPU kernels: ${reason}")
  file(REMOVE_RECURSE "${staged}" "${inner}")
  file(WRITE "${staged}/fluxlet/ops/kernels/cpu/build_failure.txt" "${reason}")
  set(failed TRUE PARENT_SCOPE)
endfunction()

# Runs CMake with these arguments, unless an earlier step has failed.
macro(attempt)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" ${ARGN} RESULT_VARIABLE status
                    OUTPUT_VARIABLE log ERROR_VARIABLE log)
    message(STATUS "${log}")
    if(NOT status EQUAL 0)
      summarise("${log}")
      give_up("the C++ build failed at installation, with \"${summary}\"")
    endif()
  endif()
endmacro()

# The compiler's first error; or else CMake's first; or else the end of the log.
function(summarise log)
  if(log MATCHES "[^\n]*error: [^\n]*")
    set(log "${CMAKE_MATCH_0}")
  elseif(log MATCHES "CMake Error[^\n]*\n(.*)")
    set(log "${CMAKE_MATCH_1}")
  elseif(log MATCHES "[^\n]*\n[^\n]*\n[^\n]*\n?$")
    set(log "${CMAKE_MATCH_0}")
  endif()
  string(REGEX REPLACE "[ \t\r\n]+" " " log "${log}")
  string(SUBSTRING "${log}" 0 300 log)
  string(STRIP "${log}" log)
  set(summary "${log}" PARENT_SCOPE)
endfunction()

# What the installer or the user has set for this build holds for the inner one.
set(settings "")
get_cmake_property(names CACHE_VARIABLES)
list(FILTER names INCLUDE REGEX
     "^(FLUXLET_|XLA_|Python_|CMAKE_(BUILD_TYPE|CXX_|MAKE_PROGRAM|MODULE_LINKER_|OSX_|TOOLCHAIN_))")
foreach(name IN LISTS names)
  string(APPEND settings "set(${name} [==[${${name}}]==] CACHE STRING \"\" FORCE)\n")
endforeach()
file(WRITE "${CMAKE_BINARY_DIR}/settings.cmake" "${settings}")

set(failed FALSE)
if(WIN32)
  give_up("they are not written for Windows")
endif()
attempt(-S "${CMAKE_CURRENT_SOURCE_DIR}" -B "${inner}" -G "${CMAKE_GENERATOR}"
        -C "${CMAKE_BINARY_DIR}/settings.cmake")
attempt(--build "${inner}")
attempt(--install "${inner}" --prefix "${staged}" --strip)
install(DIRECTORY "${staged}/" DESTINATION . USE_SOURCE_PERMISSIONS)
