//! What systemd-stub, and the kernel that it starts, measure of a unified kernel image.

use cairn_model::{Components, Invalid, text};
use object::pe::ImageSectionHeader;
use sha2::digest::Output;

use super::Hash;
use super::pe::Program;
use super::stub::Stub;

/// With these, the machine chooses what is measured.
const CHOSEN_AT_BOOT: [&str; 2] = [".dtbauto", ".hwids"];
const PROFILE: &str = ".profile";
/// The x86 kernel cuts a longer command line short.
const MAX_CMDLINE: usize = 2047;
/// The first kernel that measures both its command line and its initrd.
const FIRST_KERNEL: (u32, u32) = (6, 1);
/// The first through which the agent can extend an RTMR.
const FIRST_TDX_KERNEL: (u32, u32) = (6, 16);

pub struct Uki<'a> {
    pub program: Program<'a>,
    pub stub: &'static Stub,
    /// The sections that all profiles share.
    base: &'a [ImageSectionHeader],
    /// Those of the first profile. Any other extends PCR 12, and so never passes a policy.
    profile: &'a [ImageSectionHeader],
}

impl<'a> Uki<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Invalid> {
        let program = Program::parse("the UKI", bytes)?;
        let (stub, headers) = (Stub::of(&program)?, program.headers());
        for name in headers.iter().map(|header| String::from_utf8_lossy(header.raw_name())) {
            // Old stubs compare only the start of a name.
            let mistakable = !stub.knows(&name) && stub.measured.iter().any(|known| name.starts_with(known));
            if mistakable || CHOSEN_AT_BOOT.contains(&&*name) {
                return Err(Invalid(format!(
                    "the UKI has a {name} section, so its file does not fix what is measured"
                )));
            }
        }
        let starts_profile =
            |header: &ImageSectionHeader| stub.knows(PROFILE) && header.raw_name() == PROFILE.as_bytes();
        let mut parts = headers.chunk_by(|_, next| !starts_profile(next));
        let (base, profile) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        Ok(Self { program, stub, base, profile })
    }

    pub fn kernel(&self) -> Result<Program<'a>, Invalid> {
        let bytes = self.section(".linux")?.ok_or_else(|| Invalid("the UKI has no .linux section".into()))?;
        if let Some((major, minor)) = kernel_version(bytes).filter(|version| *version < FIRST_KERNEL) {
            return Err(Invalid(format!(
                "the UKI has Linux {major}.{minor}, which does not measure its command line; use {}.{} or later",
                FIRST_KERNEL.0, FIRST_KERNEL.1
            )));
        }
        Program::parse("the kernel in the UKI", bytes)
    }

    pub fn kernel_extends_rtmrs(&self) -> Result<bool, Invalid> {
        Ok(self.section(".linux")?.and_then(kernel_version).is_none_or(|version| version >= FIRST_TDX_KERNEL))
    }

    pub fn kubernetes(&self) -> Result<Option<Components>, Invalid> {
        let os_release = String::from_utf8_lossy(self.section(".osrel")?.unwrap_or_default());
        let ours = os_release.lines().any(|line| line.starts_with("CAIRN_KUBERNETES_"));
        ours.then(|| Components::from_os_release(&os_release)).transpose()
    }

    pub fn cmdline(&self) -> Result<Option<String>, Invalid> {
        match self.section(".cmdline")?.map(|section| self.stub.cmdline(section)) {
            Some(text) if !text.is_ascii() || text.len() > MAX_CMDLINE => {
                Err(Invalid(format!("the UKI's command line must be at most {MAX_CMDLINE} characters of ASCII")))
            }
            text => Ok(text),
        }
    }

    /// The kernel measures its command line and its initrd, each only if it gets one.
    pub fn kernel_events<H: Hash>(&self) -> Result<Vec<Output<H>>, Invalid> {
        let cmdline = self.cmdline()?.map(|cmdline| H::digest(text::uefi_string(&cmdline)));
        Ok(cmdline.into_iter().chain(self.initrd::<H>()?).collect())
    }

    pub fn stub_events<H: Hash>(&self) -> Result<Vec<Output<H>>, Invalid> {
        let mut events = Vec::new();
        for name in self.stub.measured {
            if let Some(content) = self.section(name)? {
                events.extend([H::digest(format!("{name}\0")), H::digest(content)]);
            }
        }
        Ok(events)
    }

    /// The digest of the one initrd that the stub puts together.
    fn initrd<H: Hash>(&self) -> Result<Option<Output<H>>, Invalid> {
        let mut archives = Vec::new();
        for (section, name) in self.stub.extra_files {
            archives.extend(self.section(section)?.map(|content| extra_archive(name, content)));
        }
        let embedded = [self.section(".ucode")?, self.section(".initrd")?].into_iter().flatten();
        let parts: Vec<&[u8]> = embedded.chain(archives.iter().map(Vec::as_slice)).collect();
        let padded = |hash: H, part: &&[u8]| hash.chain_update(part).chain_update(padding(part.len()));
        Ok(match parts[..] {
            [] => None,
            [only] => Some(H::digest(only)),
            _ => Some(parts.iter().fold(H::new(), padded).finalize()),
        })
    }

    /// A section that the stub uses.
    fn section(&self, name: &str) -> Result<Option<&'a [u8]>, Invalid> {
        if !self.stub.knows(name) {
            return Ok(None);
        }
        let replaced = self.profile.iter().any(|header| header.raw_name() == name.as_bytes());
        self.program.section(if replaced { self.profile } else { self.base }, name)
    }
}

/// From the setup header of the x86 boot protocol.
fn kernel_version(kernel: &[u8]) -> Option<(u32, u32)> {
    let setup = kernel.get(0x200..).filter(|setup| setup.get(2..6) == Some(b"HdrS"))?;
    let offset = u16::from_le_bytes(*setup.get(14..)?.first_chunk()?);
    let text = String::from_utf8_lossy(setup.get(offset.into()..)?.first_chunk::<16>()?);
    let mut numbers = text.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// The cpio archive of one file in `/.extra`, byte for byte as the stub writes it.
fn extra_archive(name: &str, content: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    let path = format!(".extra/{name}");
    for (inode, mode, path, content) in
        [(1, 0o040_555, ".extra", &[][..]), (2, 0o100_444, &path, content), (0, 0, "TRAILER!!!", &[])]
    {
        let fields = [inode, mode, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, path.len() + 1, 0];
        let fields: String = fields.iter().map(|field| format!("{field:08x}")).collect();
        // The stub's trailer is a constant, and the only entry with its hex in capitals.
        let fields = if inode == 0 { fields.to_ascii_uppercase() } else { fields };
        for part in [format!("070701{fields}{path}\0").as_bytes(), content] {
            archive.extend(part);
            archive.extend(padding(part.len()));
        }
    }
    archive
}

fn padding(length: usize) -> Vec<u8> {
    vec![0; length.wrapping_neg() % 4]
}
