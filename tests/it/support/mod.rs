//! Helpers and doubles that several tests share.

#![allow(dead_code)]

pub mod netns;
