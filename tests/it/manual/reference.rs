//! The parts of the manual that come from the code are current. `make reference` rewrites them.

use std::{env, fs};

use super::page::{self, root};
use super::{assert_none, figures, generated};

const BEGIN: &str = "<!-- generated: ";
const END: &str = "<!-- end -->\n";

#[test]
fn what_comes_from_the_code_is_current() {
    let mut faults = Vec::new();
    for page in page::all() {
        let current = with_current_parts(&figures::with_current_figures(&page));
        if current == page.text {
            continue;
        }
        if env::var_os("CAIRN_WRITE_REFERENCE").is_some() {
            fs::write(root().join(&page.name), current).unwrap();
        } else {
            let line = current.lines().zip(page.text.lines()).take_while(|(new, old)| new == old).count() + 1;
            faults.push(format!("{}:{line} is stale; run `make reference`", page.name));
        }
    }
    assert_none(&faults);
}

/// Without its markers a page would never be stale.
#[test]
fn every_generated_part_is_on_one_page() {
    let pages = page::all();
    for (name, _) in generated::PARTS {
        let marker = format!("\n{BEGIN}{name} -->\n");
        assert_eq!(pages.iter().filter(|page| page.text.contains(&marker)).count(), 1, "{name}");
    }
}

fn with_current_parts(text: &str) -> String {
    let mut text = text.to_owned();
    for (name, write) in generated::PARTS {
        let marker = format!("\n{BEGIN}{name} -->\n");
        if let Some((before, rest)) = text.split_once(&marker) {
            let (_, after) = rest.split_once(END).expect(name);
            text = format!("{before}{marker}\n{}\n\n{END}{after}", write().trim());
        }
    }
    text
}
