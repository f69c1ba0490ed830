//! The kernel settings that an owner may change: limits and tuning, and nothing that guards the node.

use super::{is_listed, is_plain, refusal};
use crate::Invalid;

const MAX_BYTES: usize = 128;

const ALLOWED: &str = "fs.aio-max-nr fs.file-max fs.nr_open fs.pipe-max-size fs.mount-max fs.epoll.* fs.inotify.* \
    kernel.pid_max kernel.threads-max kernel.numa_balancing kernel.sched_autogroup_enabled kernel.pty.max \
    kernel.msgmax kernel.msgmnb kernel.msgmni kernel.sem kernel.shmall kernel.shmmax kernel.shmmni \
    net.core.somaxconn net.core.netdev_* net.core.rmem_* net.core.wmem_* net.core.optmem_max net.core.busy_* \
    net.core.default_qdisc net.ipv4.tcp_* net.ipv4.udp_* net.ipv4.ip_local_port_range \
    net.ipv4.ip_local_reserved_ports net.ipv4.neigh.default.gc_* net.unix.max_dgram_qlen \
    user.max_* vm.max_map_count vm.dirty_* vm.min_free_kbytes vm.nr_hugepages vm.nr_overcommit_hugepages \
    vm.swappiness vm.vfs_cache_pressure vm.watermark_* vm.zone_reclaim_mode";

const REFUSED: &[(&str, &str)] = &[
    (
        "kernel.core_* kernel.modprobe kernel.hotplug kernel.poweroff_cmd kernel.usermodehelper.* kernel.kexec_* \
         fs.binfmt_misc.* fs.suid_dumpable",
        "it could run a program that was not measured, or write out keys",
    ),
    ("kernel.sysrq kernel.printk* kernel.ctrl-alt-del", "the console belongs to the host"),
    (
        "net.ipv4.ip_forward net.ipv4.conf.* net.ipv6.* net.bridge.* net.netfilter.* net.nf_conntrack_max",
        "routing and the firewall keep the pods' traffic on the mesh",
    ),
    ("vm.overcommit_memory vm.panic_on_oom kernel.panic* kernel.keys.*", "the kubelet or the image sets it"),
];

pub fn check(name: &str, value: &str) -> Result<(), Invalid> {
    check_name(name)?;
    if value.len() > MAX_BYTES {
        return Err(Invalid(format!("settings.sysctls: {name} is over the limit of {MAX_BYTES} bytes")));
    }
    if !is_plain(value, MAX_BYTES, "-_, ") {
        return Err(Invalid(format!("settings.sysctls: {name} takes numbers or words, on one line")));
    }
    Ok(())
}

pub fn check_name(name: &str) -> Result<(), Invalid> {
    // The name becomes a path.
    let is_name = name.len() <= MAX_BYTES && name.split('.').all(|part| is_plain(part, MAX_BYTES, "-_"));
    if !is_name || !is_listed(ALLOWED, name) {
        return Err(refusal("sysctls", name, REFUSED, &[ALLOWED]));
    }
    Ok(())
}
