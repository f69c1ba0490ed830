//! What systemd-stub, and the kernel that it starts, measure of a unified kernel image.

use anyhow::{Context, Result, bail, ensure};
use cairn_model::{Components, ImagePrograms, text};
use object::pe::ImageSectionHeader;
use sha2::digest::Output;

use super::Hash;
use super::pe::Program;

/// With these, the machine chooses what is measured.
const CHOSEN_AT_BOOT: [&str; 2] = [".dtbauto", ".hwids"];
const PROFILE: &str = ".profile";
/// The x86 kernel cuts a longer command line short.
const MAX_CMDLINE: usize = 2047;
/// The first kernel that measures both its command line and its initrd.
const FIRST_KERNEL: (u32, u32) = (6, 1);
/// The first through which the agent can extend an RTMR.
const FIRST_TDX_KERNEL: (u32, u32) = (6, 16);
/// From here on the stub puts a secret of the machine into the initrd.
const FIRST_WITH_BOOT_SECRET: u32 = 261;

const PCRSIG: (&str, &str) = (".pcrsig", "tpm2-pcr-signature.json");
const PCRPKEY: (&str, &str) = (".pcrpkey", "tpm2-pcr-public-key.pem");

/// Each row comes from that release's source. All of them have the firmware load the kernel, which so enters PCR 4.
const KNOWN: [Stub; 3] = [
    Stub {
        version: 252,
        measured: &[".linux", ".osrel", ".cmdline", ".initrd", ".splash", ".dtb", ".pcrpkey"],
        extra_files: &[PCRSIG, PCRPKEY],
        trims_start: false,
    },
    Stub {
        version: 254,
        measured: &[".linux", ".osrel", ".cmdline", ".initrd", ".splash", ".dtb", ".uname", ".sbat", ".pcrpkey"],
        extra_files: &[PCRSIG, PCRPKEY],
        trims_start: false,
    },
    Stub {
        version: 257,
        measured: &[
            ".linux", ".osrel", ".cmdline", ".initrd", ".ucode", ".splash", ".dtb", ".uname", ".sbat", ".pcrpkey",
            ".profile",
        ],
        extra_files: &[PCRSIG, PCRPKEY, (".osrel", "os-release"), (".profile", "profile")],
        trims_start: true,
    },
];

/// What differs between releases of systemd-stub.
pub struct Stub {
    pub version: u32,
    /// In the order in which they extend PCR 11.
    measured: &'static [&'static str],
    /// Sections that are appended to the initrd as files under `/.extra`, in order.
    extra_files: &'static [(&'static str, &'static str)],
    /// Whether it also drops white space before the command line, and takes DEL for some.
    trims_start: bool,
}

impl Stub {
    fn of(uki: &Program) -> Result<&'static Self> {
        let version = uki.systemd_version("systemd-stub")?;
        let version = version.context("this EFI program is not a UKI made with systemd-stub")?;
        KNOWN.iter().find(|stub| stub.version == version).with_context(|| {
            let cause = match version {
                FIRST_WITH_BOOT_SECRET.. => "which adds a secret of the machine to the initrd, so PCR 9 is not fixed",
                _ => "whose measurements are not known",
            };
            let known = KNOWN.map(|stub| stub.version.to_string()).join(", ");
            format!("the UKI has systemd-stub {version}, {cause}; build it with one of {known}")
        })
    }

    fn knows(&self, section: &str) -> bool {
        self.measured.contains(&section) || section == PCRSIG.0
    }

    /// The command line as the stub passes it on: up to the first NUL, with spaces for control characters.
    fn cmdline(&self, section: &[u8]) -> String {
        let is_blank = |byte: u8| byte < b' ' || (self.trims_start && byte.is_ascii_control());
        let bytes = section.iter().copied().take_while(|byte| *byte != 0);
        let text: String = bytes.map(|byte| if is_blank(byte) { ' ' } else { byte.into() }).collect();
        if self.trims_start { text.trim_matches(' ') } else { text.trim_end_matches(' ') }.to_owned()
    }
}

pub struct Uki<'a> {
    pub program: Program<'a>,
    pub stub: &'static Stub,
    /// The sections that all profiles share.
    base: &'a [ImageSectionHeader],
    /// Those of the first profile. Any other extends PCR 12, and so never passes a policy.
    profile: &'a [ImageSectionHeader],
}

impl<'a> Uki<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let program = Program::parse("the UKI", bytes)?;
        let (stub, headers) = (Stub::of(&program)?, program.headers());
        for name in headers.iter().map(|header| String::from_utf8_lossy(header.raw_name())) {
            // Old stubs compare only the start of a name.
            let mistakable = !stub.knows(&name) && stub.measured.iter().any(|known| name.starts_with(known));
            if mistakable || CHOSEN_AT_BOOT.contains(&&*name) {
                bail!("the UKI has a {name} section, so its file does not fix what is measured");
            }
        }
        let starts_profile =
            |header: &ImageSectionHeader| stub.knows(PROFILE) && header.raw_name() == PROFILE.as_bytes();
        let mut parts = headers.chunk_by(|_, next| !starts_profile(next));
        let (base, profile) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        Ok(Self { program, stub, base, profile })
    }

    pub fn kernel(&self) -> Result<Program<'a>> {
        let bytes = self.section(".linux")?.context("the UKI has no .linux section")?;
        if let Some((major, minor)) = kernel_version(bytes).filter(|version| *version < FIRST_KERNEL) {
            let advice = format!("use {}.{} or later", FIRST_KERNEL.0, FIRST_KERNEL.1);
            bail!("the UKI has Linux {major}.{minor}, which does not measure its command line; {advice}");
        }
        Program::parse("the kernel in the UKI", bytes)
    }

    pub fn kernel_extends_rtmrs(&self) -> Result<bool> {
        Ok(self.section(".linux")?.and_then(kernel_version).is_none_or(|version| version >= FIRST_TDX_KERNEL))
    }

    pub fn kubernetes(&self) -> Result<Option<Components>> {
        let os_release = String::from_utf8_lossy(self.section(".osrel")?.unwrap_or_default());
        let ours = os_release.lines().any(|line| line.starts_with("CAIRN_KUBERNETES_"));
        Ok(ours.then(|| Components::from_os_release(&os_release)).transpose()?)
    }

    pub fn etcd_version(&self) -> Result<Option<String>> {
        let os_release = String::from_utf8_lossy(self.section(".osrel")?.unwrap_or_default());
        Ok(ImagePrograms::from_os_release(&os_release).ok().map(|programs| programs.etcd_version))
    }

    pub fn cmdline(&self) -> Result<Option<String>> {
        let text = self.section(".cmdline")?.map(|section| self.stub.cmdline(section));
        let fits = text.as_ref().is_none_or(|text| text.is_ascii() && text.len() <= MAX_CMDLINE);
        ensure!(fits, "the UKI's command line must be at most {MAX_CMDLINE} characters of ASCII");
        Ok(text)
    }

    /// The kernel measures its command line and its initrd, each only if it gets one.
    pub fn kernel_events<H: Hash>(&self) -> Result<Vec<Output<H>>> {
        let cmdline = self.cmdline()?.map(|cmdline| H::digest(text::uefi_string(&cmdline)));
        Ok(cmdline.into_iter().chain(self.initrd::<H>()?).collect())
    }

    pub fn stub_events<H: Hash>(&self) -> Result<Vec<Output<H>>> {
        let mut events = Vec::new();
        for name in self.stub.measured {
            if let Some(content) = self.section(name)? {
                events.extend([H::digest(format!("{name}\0")), H::digest(content)]);
            }
        }
        Ok(events)
    }

    /// The digest of the one initrd that the stub puts together.
    fn initrd<H: Hash>(&self) -> Result<Option<Output<H>>> {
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
    fn section(&self, name: &str) -> Result<Option<&'a [u8]>> {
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
