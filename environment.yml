# What building attnc needs, from conda-forge. tools/setup makes it in .conda where apt cannot help.
name: attnc
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc
  - gxx
  - binutils
  - cmake >=3.25
  - ninja
  - python >=3.11,<3.14
  - pip
  - cli11 >=2.1,<3
  - fmt >=9,<13
  - nlohmann_json >=3.11,<4
  - tomlplusplus >=3.3,<4
