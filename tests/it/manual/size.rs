//! The pages that people read stay few and short. What they look up, in `docs/reference/`, is not counted.

use super::page;

const MAX_PAGES: usize = 16;
const MAX_WORDS: usize = 24_000;

#[test]
fn the_manual_stays_within_its_pages_and_words() {
    let mut pages = page::all();
    pages.retain(|page| !page.name.starts_with("docs/reference/"));
    assert!(pages.len() <= MAX_PAGES, "there are {} pages; write into those that exist", pages.len());
    let words: usize = pages.iter().map(|page| page.text.split_whitespace().count()).sum();
    assert!(words <= MAX_WORDS, "there are {words} words, of at most {MAX_WORDS}");
}
