//! The manual, held to the code.

mod commands;
pub mod figures;
mod files;
mod generated;
mod links;
pub mod page;
mod reference;
mod runs;
mod size;

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "the manual is wrong:\n{}", faults.join("\n"));
}
