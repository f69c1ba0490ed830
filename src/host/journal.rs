//! Durable lines in a folder, in parts that each have room of their own. Writers who wait together share one sync.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow};
use cairn_os::files;
use cairn_os::tasks::lock;
use tokio::sync::{mpsc, oneshot};

use super::tags::Tags;

/// A part has two files. When the newer has reached this size, the older goes.
pub const FILE_BYTES: u64 = 4 << 20;
const QUEUE: usize = 8192;
/// A file ends at most so many lines past its size.
const BATCH: usize = 512;

#[derive(Clone)]
pub struct Journal {
    /// Held to use any file in it.
    place: Arc<Mutex<Place>>,
    queue: mpsc::Sender<Line>,
}

struct Place {
    folder: PathBuf,
    tags: Tags,
}

struct Line {
    part: &'static str,
    text: String,
    done: oneshot::Sender<Result<u64, String>>,
}

impl Journal {
    /// It touches the folder only once there is something to write.
    pub fn new(folder: PathBuf, tags: Tags) -> Result<Self> {
        let (place, (queue, lines)) = (Arc::new(Mutex::new(Place { folder, tags })), mpsc::channel(QUEUE));
        let shared = place.clone();
        std::thread::Builder::new().name("journal".into()).spawn(move || write_all(&shared, lines))?;
        Ok(Self { place, queue })
    }

    /// Returns once the line is on the disk, with the number of the batch that took it there.
    pub async fn append(&self, part: &'static str, text: String) -> Result<u64> {
        let (done, outcome) = oneshot::channel();
        self.queue.send(Line { part, text, done }).await.map_err(|_| anyhow!("the writer has ended"))?;
        outcome.await?.map_err(|cause| anyhow!(cause))
    }

    /// Does not wait, and drops the line if the queue is full.
    pub fn offer(&self, part: &'static str, text: String) {
        let _ = self.queue.try_send(Line { part, text, done: oneshot::channel().0 });
    }

    /// Goes on in another folder, and takes its lines along. After a crash in between, some are there twice. It blocks.
    pub fn move_to(&self, folder: &Path, tags: Tags, parts: &[&str]) -> Result<()> {
        let mut place = lock(&self.place);
        if place.folder == folder {
            return Ok(());
        }
        let old = std::mem::replace(&mut *place, Place { folder: folder.to_owned(), tags });
        for part in parts {
            for path in paths(&old.folder, part).iter().filter(|path| path.exists()) {
                let moved = append(&place, part, &old.tags.read_log(path)?);
                moved.with_context(|| format!("cannot write to {}", folder.display()))?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// The lines of a part, the oldest first. It blocks.
    pub fn read(&self, part: &str) -> Result<String> {
        let place = lock(&self.place);
        paths(&place.folder, part).iter().map(|path| place.tags.read_log(path)).collect()
    }
}

fn write_all(place: &Mutex<Place>, mut queue: mpsc::Receiver<Line>) {
    let (mut lines, mut batch) = (Vec::new(), 0);
    while queue.blocking_recv_many(&mut lines, BATCH) > 0 {
        batch += 1;
        let mut parts = BTreeMap::<_, Vec<Line>>::new();
        lines.drain(..).for_each(|line| parts.entry(line.part).or_default().push(line));
        for (part, lines) in parts {
            let text: String = lines.iter().flat_map(|line| [line.text.as_str(), "\n"]).collect();
            let outcome = append(&lock(place), part, &text).map(|()| batch);
            for line in lines {
                let _ = line.done.send(outcome.as_ref().copied().map_err(ToString::to_string));
            }
        }
    }
}

fn append(Place { folder, tags }: &Place, part: &str, lines: &str) -> io::Result<()> {
    let [older, newer] = paths(folder, part);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    if fs::metadata(&newer).is_ok_and(|metadata| metadata.len() >= FILE_BYTES) {
        fs::rename(&newer, older)?;
    }
    let mut file = OpenOptions::new().append(true).create(true).mode(files::SECRET).open(&newer)?;
    let length = file.metadata()?.len();
    file.write_all(tags.batch(&newer, lines).as_bytes())?;
    file.sync_data()?;
    if length == 0 {
        folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())?;
    }
    Ok(())
}

fn paths(folder: &Path, part: &str) -> [PathBuf; 2] {
    [folder.join(format!("{part}.1")), folder.join(part)]
}
