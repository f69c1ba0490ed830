//! The shape of the source: what may import or link what.

mod cycles;
mod dependencies;
mod imports;
