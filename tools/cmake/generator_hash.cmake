# Writes to OUTPUT the C source of a string that changes whenever one of FILES does.
foreach(file IN LISTS FILES)
  file(SHA256 "${file}" hash)
  string(SHA256 all "${all}${hash}")
endforeach()
file(WRITE "${OUTPUT}" "const char* const attnc_generator_hash = \"${all}\";\n")
