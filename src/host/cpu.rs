//! What kind of processor this is.

/// The CPUID leaf in which a hypervisor names itself.
const HYPERVISOR_LEAF: u32 = 0x4000_0000;

/// Whether QEMU emulates the processor, at a tenth of the speed or less. Use it only for patience, as the host can lie.
pub fn is_emulated() -> bool {
    let leaf = std::arch::x86_64::__cpuid(HYPERVISOR_LEAF);
    [leaf.ebx, leaf.ecx, leaf.edx].map(u32::to_le_bytes).as_flattened() == b"TCGTCGTCGTCG"
}
