//! What systemd-stub, and the kernel that it starts, measure of a unified kernel image.

use sha2::{Digest as _, Sha256};

use super::pe::Program;
use super::replay;
use crate::model::{Components, Digest, ImageMeasurements, Invalid};

/// Each release may measure other things, so a prediction holds for one.
const STUB_VERSION: &str = "257";
/// In the order in which the stub extends PCR 11.
const MEASURED: [&str; 10] =
    [".linux", ".osrel", ".cmdline", ".initrd", ".ucode", ".splash", ".dtb", ".uname", ".sbat", ".pcrpkey"];
/// With these, the machine or the boot menu chooses what is measured.
const CHOSEN_AT_BOOT: [&str; 3] = [".profile", ".dtbauto", ".hwids"];
/// Sections that the stub appends to the initrd as files under `/.extra`, in its order.
const EXTRA_FILES: [(&str, &str); 3] =
    [(".pcrsig", "tpm2-pcr-signature.json"), (".pcrpkey", "tpm2-pcr-public-key.pem"), (".osrel", "os-release")];
/// The x86 kernel cuts a longer command line short.
const MAX_CMDLINE: usize = 2047;

pub struct Uki<'a>(Program<'a>);

impl<'a> Uki<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Invalid> {
        let uki = Self(Program::parse("the UKI", bytes)?);
        uki.check_stub()?;
        for name in CHOSEN_AT_BOOT {
            if uki.0.section(name)?.is_some() {
                return Err(Invalid(format!(
                    "the UKI has a {name} section, so its file does not fix what is measured"
                )));
            }
        }
        Ok(uki)
    }

    pub fn measurements(&self) -> Result<ImageMeasurements, Invalid> {
        let cmdline = self.cmdline()?;
        let load_options: Vec<u8> = cmdline.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect();
        Ok(ImageMeasurements {
            loader: None,
            uki: self.0.authenticode()?,
            kernel: Program::parse("the kernel in the UKI", self.required(".linux")?)?.authenticode()?,
            cmdline,
            pcr9: replay([Digest::of(load_options), self.initrd()?]),
            pcr11: self.pcr11()?,
        })
    }

    pub fn kubernetes(&self) -> Result<Option<Components>, Invalid> {
        let os_release = String::from_utf8_lossy(self.required(".osrel")?);
        let ours = os_release.lines().any(|line| line.starts_with("CAIRN_KUBERNETES_"));
        ours.then(|| Components::from_os_release(&os_release)).transpose()
    }

    fn check_stub(&self) -> Result<(), Invalid> {
        let magic = String::from_utf8_lossy(self.0.section(".sdmagic")?.unwrap_or_default());
        let Some(release) = magic.strip_prefix("#### LoaderInfo: systemd-stub ") else {
            return Err(Invalid("this EFI program is not a UKI made with systemd-stub".into()));
        };
        let version = release.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
        if version != STUB_VERSION {
            return Err(Invalid(format!(
                "the UKI has systemd-stub {version:.20}, but only the measurements of {STUB_VERSION} are known; \
                 build it with `cairn image build`"
            )));
        }
        Ok(())
    }

    /// As the stub passes it on: up to the first NUL, trimmed, and with spaces for control characters.
    fn cmdline(&self) -> Result<String, Invalid> {
        let text = self.required(".cmdline")?.iter().take_while(|byte| **byte != 0);
        let text: String = text.map(|byte| if byte.is_ascii_control() { ' ' } else { char::from(*byte) }).collect();
        let text = text.trim_matches(' ');
        if !text.is_ascii() || !(1..=MAX_CMDLINE).contains(&text.len()) {
            return Err(Invalid(format!("the UKI's command line must be 1 to {MAX_CMDLINE} characters of ASCII")));
        }
        Ok(text.to_owned())
    }

    /// The digest of the one initrd that the stub puts together.
    fn initrd(&self) -> Result<Digest, Invalid> {
        let mut hash = Sha256::new();
        for part in [self.0.section(".ucode")?, self.0.section(".initrd")?].into_iter().flatten() {
            hash.update(part);
            hash.update(padding(part.len()));
        }
        for (section, name) in EXTRA_FILES {
            if let Some(content) = self.0.section(section)? {
                hash.update(extra_archive(name, content));
            }
        }
        Ok(Digest(hash.finalize().into()))
    }

    fn pcr11(&self) -> Result<Digest, Invalid> {
        let mut events = Vec::new();
        for name in MEASURED {
            if let Some(content) = self.0.section(name)? {
                events.extend([Digest::of(format!("{name}\0")), Digest::of(content)]);
            }
        }
        Ok(replay(events))
    }

    fn required(&self, name: &str) -> Result<&'a [u8], Invalid> {
        self.0.section(name)?.ok_or_else(|| Invalid(format!("the UKI has no {name} section")))
    }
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
