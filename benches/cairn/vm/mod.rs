//! Benchmarks that boot machines. Cairn and its baselines get the same ones, from `cairn local`.

mod baseline;
mod boot;
mod cluster;
mod follower;
mod kubernetes;
mod machines;
mod probe;

use std::path::Path;

use cairn_image::tools::Tools;
use gpt::partition_types::Type;

use crate::Benchmark;

pub const BENCHMARKS: &[Benchmark] = &[
    Benchmark { name: "boot", run: boot::measure },
    Benchmark { name: "baseline-image", run: baseline::image::build_only },
    Benchmark { name: "cluster", run: cluster::measure },
];

fn tools() -> Tools {
    Tools::ensure(&|step| eprintln!("{step}")).unwrap()
}

fn busybox() -> Vec<u8> {
    std::fs::read(tools().path("usr/bin/busybox")).unwrap()
}

/// Where the first partition of this type begins, in bytes.
fn partition_start(disk: &Path, kind: Type) -> u64 {
    let table = gpt::GptConfig::new().open(disk).unwrap();
    let partition = table.partitions().values().find(|partition| partition.part_type_guid == kind).unwrap();
    partition.bytes_start(*table.logical_block_size()).unwrap()
}
