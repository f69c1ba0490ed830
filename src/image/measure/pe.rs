//! EFI programs: their sections, and the hash that firmware measures.

use anyhow::{Context, Error, Result, anyhow, ensure};
use object::LittleEndian;
use object::pe::ImageSectionHeader;
use object::read::pe::PeFile64;
use sha2::digest::Output;

use super::Hash;

/// The PE format's own limit. Sections may overlap, so without it a small file could take hours to hash.
const MAX_SECTIONS: usize = 96;

pub struct Program<'a> {
    /// What errors call it.
    what: &'static str,
    file: PeFile64<'a>,
}

impl<'a> Program<'a> {
    pub fn parse(what: &'static str, bytes: &'a [u8]) -> Result<Self> {
        let file = PeFile64::parse(bytes).with_context(|| format!("{what} is no 64-bit EFI program"))?;
        ensure!(file.section_table().len() <= MAX_SECTIONS, "{what} has more than {MAX_SECTIONS} sections");
        Ok(Self { what, file })
    }

    pub fn authenticode<H: Hash>(&self) -> Result<Output<H>> {
        let mut hash = H::new();
        authenticode::authenticode_digest(&self.file, &mut hash).map_err(|_| self.damaged())?;
        Ok(hash.finalize())
    }

    /// The major version, if this is the named program of systemd's.
    pub fn systemd_version(&self, program: &str) -> Result<Option<u32>> {
        let magic = String::from_utf8_lossy(self.section(self.headers(), ".sdmagic")?.unwrap_or_default());
        let release = magic.strip_prefix(&format!("#### LoaderInfo: {program} "));
        Ok(release
            .and_then(|text| text.trim_start_matches('v').split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()))
    }

    pub fn headers(&self) -> &'a [ImageSectionHeader] {
        self.file.section_table().iter().as_slice()
    }

    /// A section as it lies in memory, without the file's padding. An empty one counts as absent.
    pub fn section(&self, among: &[ImageSectionHeader], name: &str) -> Result<Option<&'a [u8]>> {
        let mut named = among.iter().filter(|section| section.raw_name() == name.as_bytes());
        let Some(section) = named.next() else { return Ok(None) };
        ensure!(named.next().is_none(), "{} has more than one {name} section", self.what);
        let data = section.pe_data(self.file.data()).map_err(|_| self.damaged())?;
        let is_whole = data.len() == section.virtual_size.get(LittleEndian) as usize;
        ensure!(is_whole, "the {name} section of {} is longer in memory than in the file", self.what);
        Ok(Some(data).filter(|data| !data.is_empty()))
    }

    fn damaged(&self) -> Error {
        anyhow!("{} is cut short or damaged; build or copy the image again", self.what)
    }
}
