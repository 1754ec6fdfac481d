#include "compiler/emit/elf_edits.h"

#include <elf.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace attnc::compiler {
namespace {

struct CetNote {
  Elf64_Nhdr header = {4, 16, NT_GNU_PROPERTY_TYPE_0};
  std::array<char, 4> owner = {"GNU"};
  uint32_t property = GNU_PROPERTY_X86_FEATURE_1_AND;
  uint32_t size = sizeof(features);
  uint32_t features = GNU_PROPERTY_X86_FEATURE_1_IBT | GNU_PROPERTY_X86_FEATURE_1_SHSTK;
  uint32_t padding = 0;
};

template <class T>
std::vector<T> read_table(std::string_view object, size_t offset, size_t count) {
  std::vector<T> table(count);
  object.copy(reinterpret_cast<char*>(table.data()), count * sizeof(T), offset);
  return table;
}

/// Appends aligned bytes to `object`, and returns their offset.
size_t append_aligned(std::string& object, const void* bytes, size_t size) {
  const size_t offset = (object.size() + 7) / 8 * 8;
  object.resize(offset);
  object.append(static_cast<const char*>(bytes), size);
  return offset;
}

void require_endbr64(std::string_view object, const std::vector<Elf64_Shdr>& sections) {
  constexpr std::string_view kEndbr64 = "\xF3\x0F\x1E\xFA";
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    for (const Elf64_Sym& symbol :
         read_table<Elf64_Sym>(object, table.sh_offset, table.sh_size / sizeof(Elf64_Sym))) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || ELF64_ST_BIND(symbol.st_info) == STB_LOCAL ||
          symbol.st_shndx == SHN_UNDEF) {
        continue;
      }
      const size_t start = sections.at(symbol.st_shndx).sh_offset + symbol.st_value;
      if (object.substr(start).starts_with(kEndbr64)) continue;
      const std::string name = &object.at(sections.at(table.sh_link).sh_offset + symbol.st_name);
      throw std::logic_error(name + " does not start with endbr64");
    }
  }
}

}  // namespace

// Halide cannot set the module flag with which LLVM would write the note and exempt its jump tables
// from tracking. LLVM's command-line options are the only way in.
void enable_branch_tracking() {
  // NOLINTBEGIN(concurrency-mt-unsafe): a compiling process has one thread.
  std::string options = "-x86-indirect-branch-tracking -min-jump-table-entries=1000000";
  if (const char* const others = std::getenv("HL_LLVM_ARGS")) options += std::string(" ") + others;
  setenv("HL_LLVM_ARGS", options.c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

// A longer copy of the table of names goes at the end of the file.
std::string with_prefixed_symbols(std::string object, const std::string& prefix) {
  const Elf64_Ehdr header = read_table<Elf64_Ehdr>(object, 0, 1).front();
  auto sections = read_table<Elf64_Shdr>(object, header.e_shoff, header.e_shnum);
  const Elf64_Shdr& table = *std::ranges::find(sections, SHT_SYMTAB, &Elf64_Shdr::sh_type);
  Elf64_Shdr& names = sections.at(table.sh_link);
  std::string text = object.substr(names.sh_offset, names.sh_size);
  auto symbols = read_table<Elf64_Sym>(object, table.sh_offset, table.sh_size / sizeof(Elf64_Sym));
  for (Elf64_Sym& symbol : symbols) {
    if (ELF64_ST_BIND(symbol.st_info) != STB_GLOBAL || symbol.st_shndx == SHN_UNDEF) continue;
    const std::string name = prefix + &text.at(symbol.st_name);
    symbol.st_name = static_cast<Elf64_Word>(text.size());
    text += name + '\0';
  }
  names.sh_offset = append_aligned(object, text.data(), text.size());
  names.sh_size = text.size();
  std::memcpy(&object.at(table.sh_offset), symbols.data(), table.sh_size);
  std::memcpy(&object.at(header.e_shoff), sections.data(), sections.size() * sizeof(Elf64_Shdr));
  return object;
}

// Nothing in the file moves. The note, the section names and the section table go at its end.
std::string with_cet_note(std::string object) {
  Elf64_Ehdr header = read_table<Elf64_Ehdr>(object, 0, 1).front();
  auto sections = read_table<Elf64_Shdr>(object, header.e_shoff, header.e_shnum);
  require_endbr64(object, sections);

  Elf64_Shdr& names = sections.at(header.e_shstrndx);
  const auto name = static_cast<Elf64_Word>(names.sh_size);
  const std::string text =
      object.substr(names.sh_offset, names.sh_size) + NOTE_GNU_PROPERTY_SECTION_NAME + '\0';
  names.sh_offset = append_aligned(object, text.data(), text.size());
  names.sh_size = text.size();

  const CetNote note;
  sections.push_back({.sh_name = name,
                      .sh_type = SHT_NOTE,
                      .sh_flags = SHF_ALLOC,
                      .sh_offset = append_aligned(object, &note, sizeof(note)),
                      .sh_size = sizeof(note),
                      .sh_addralign = 8});
  header.e_shoff = append_aligned(object, sections.data(), sections.size() * sizeof(Elf64_Shdr));
  header.e_shnum = static_cast<uint16_t>(sections.size());
  std::memcpy(object.data(), &header, sizeof(header));
  return object;
}

}  // namespace attnc::compiler
