#include "compiler/emit/data_object.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "compiler/emit/elf_edits.h"

namespace attnc::compiler {
namespace {

constexpr size_t kWord = sizeof(uint64_t);

template <class T>
std::string_view bytes_of(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

enum Section : uint8_t { kNull, kData, kRelocations, kSymbols, kStack, kStrings };

class ElfFile {
 public:
  uint32_t intern(std::string_view name) {
    const size_t offset = strings_.size();
    strings_.append(name).push_back('\0');
    return offset;
  }

  /// Sections are added in the order of the Section enum.
  void add(std::string_view name, Elf64_Shdr header, std::string_view contents) {
    if (!name.empty()) header.sh_name = intern(name);
    header.sh_offset = file_.size();
    header.sh_size = contents.size();
    header.sh_addralign = kWord;
    sections_.push_back(header);
    file_.append(contents).append((kWord - (contents.size() % kWord)) % kWord, '\0');
  }

  std::string finish(uint16_t machine) && {
    const uint32_t name = intern(".strtab");
    add("", {.sh_name = name, .sh_type = SHT_STRTAB}, strings_);
    const Elf64_Ehdr header = {
        .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
        .e_type = ET_REL,
        .e_machine = machine,
        .e_version = EV_CURRENT,
        .e_shoff = file_.size(),
        .e_ehsize = sizeof(Elf64_Ehdr),
        .e_shentsize = sizeof(Elf64_Shdr),
        .e_shnum = static_cast<uint16_t>(sections_.size()),
        .e_shstrndx = kStrings,
    };
    std::memcpy(file_.data(), &header, sizeof(header));
    return file_.append(bytes_of(sections_));
  }

 private:
  std::string file_ = std::string(sizeof(Elf64_Ehdr), '\0');
  std::string strings_ = std::string(1, '\0');
  std::vector<Elf64_Shdr> sections_ = {{}};
};

}  // namespace

void* DataObject::allocate_bytes(size_t size) {
  std::vector<uint64_t>& chunk = chunks_.emplace_back((size + kWord - 1) / kWord);
  size_ += chunk.size() * kWord;
  return chunk.data();
}

size_t DataObject::offset_of(const void* field) const {
  size_t start = 0;
  for (const auto& chunk : chunks_) {
    const size_t inside =
        reinterpret_cast<uintptr_t>(field) - reinterpret_cast<uintptr_t>(chunk.data());
    if (inside < chunk.size() * kWord) return start + inside;
    start += chunk.size() * kWord;
  }
  throw std::logic_error("the field is not in this object");
}

std::string_view DataObject::store(std::string_view bytes) {
  char* const copy = allocate<char>(bytes.size() + 1).data();
  return {copy, bytes.copy(copy, bytes.size())};
}

std::string DataObject::to_elf(const std::string& symbol, abi::Target target) const {
  const bool arm = (abi::target_of(target).needs & abi::kArm) != 0;
  ElfFile elf;
  constexpr size_t kSelf = 1;
  constexpr size_t kFirstGlobal = 2;
  std::vector<Elf64_Sym> symbols = {
      {},
      {.st_info = ELF64_ST_INFO(STB_LOCAL, STT_SECTION), .st_shndx = kData},
      {elf.intern(symbol), ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT), STV_DEFAULT, kData, 0,
       chunks_.front().size() * kWord},
  };
  std::vector<Elf64_Rela> relocations;
  for (const auto& [offset, function, addend] : relocations_) {
    const size_t index = function.empty() ? kSelf : symbols.size();
    if (!function.empty()) {
      symbols.push_back({elf.intern(function), ELF64_ST_INFO(STB_GLOBAL, STT_NOTYPE), STV_HIDDEN});
    }
    relocations.push_back({offset, ELF64_R_INFO(index, arm ? R_AARCH64_ABS64 : R_X86_64_64),
                           static_cast<int64_t>(addend)});
  }
  std::string data;
  for (const auto& chunk : chunks_) data += bytes_of(chunk);

  elf.add(".data.rel.ro", {.sh_type = SHT_PROGBITS, .sh_flags = SHF_ALLOC | SHF_WRITE}, data);
  elf.add(".rela.data.rel.ro",
          {.sh_type = SHT_RELA,
           .sh_link = kSymbols,
           .sh_info = kData,
           .sh_entsize = sizeof(Elf64_Rela)},
          bytes_of(relocations));
  elf.add(".symtab",
          {.sh_type = SHT_SYMTAB,
           .sh_link = kStrings,
           .sh_info = kFirstGlobal,
           .sh_entsize = sizeof(Elf64_Sym)},
          bytes_of(symbols));
  elf.add(".note.GNU-stack", {.sh_type = SHT_PROGBITS}, {});
  return arm ? std::move(elf).finish(EM_AARCH64) : with_cet_note(std::move(elf).finish(EM_X86_64));
}

}  // namespace attnc::compiler
