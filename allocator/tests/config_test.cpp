#include "config/config.hpp"

#include <doctest/doctest.h>

#include <random>

#include "config/values.hpp"
#include "placement/rounding.hpp"

using namespace autotune;

TEST_CASE("equal configurations print equally") {
  CHECK(
      canonical_text(parse_config(" Expandable: no, BACKEND:vmm ,page_size:0.5 GiB,reserve:0,")) ==
      "backend:vmm,page_size:512MiB,expandable:False");
  CHECK(parse_size("40 GB") == 40'000'000'000);
  CHECK(parse_fraction("0.7%") == parse_fraction("7e-3"));
}

TEST_CASE("an error names the knob, the value and the way out") {
  const auto refuses = [](const char* text, const char* message) {
    CHECK_THROWS_WITH_AS(parse_config(text), doctest::Contains(message), BadInput);
  };
  refuses("backend:vmm,pagesize:2MiB", "has no knob `pagesize`");
  refuses("backend:vmm,page_size:3MiB", "page_size: `3MiB` is not a multiple of 2MiB");
  refuses("backend:vmm,page_size:16", "`16` is outside 2MiB to 4GiB");
  refuses("backend:pool,page_size:2MiB", "Its knobs are round_cutoff, min_block, reserve");
  refuses("backend:vmm,reserve:0.1,reserve:0.2", "given twice");
}

TEST_CASE("a mutated configuration is refused, or prints as one that reads back the same") {
  const std::string seed = "backend:vmm,page_size:32MiB,stitch_threshold:1.5GB,headroom:0.25";
  std::mt19937 random(0);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string text = seed;
    const char letter = round % 2 ? seed[random() % seed.size()] : static_cast<char>(random());
    text.replace(random() % text.size(), random() % 3, random() % 12 / 5, letter);
    std::string canonical;
    try {
      canonical = canonical_text(parse_config(text));
    } catch (const BadInput&) {
      continue;
    }
    ++accepted;
    REQUIRE(canonical_text(parse_config(canonical)) == canonical);
  }
  CHECK(accepted > 100);
}

TEST_CASE("requests round to powers of two as far as the cutoff, then to multiples of it") {
  const Rounding round{MiB, 4 * KiB};
  CHECK(round(1) == 4 * KiB);
  CHECK(round(64 * KiB) == 64 * KiB);
  CHECK(round(64 * KiB + 1) == 128 * KiB);
  CHECK(round(2 * MiB + 1) == 3 * MiB);
}
