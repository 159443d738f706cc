//! File operations that outlast a crash, and that other processes may make at the same time.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

/// A crash at any moment leaves the old file or the new one, and perhaps a draft beside it.
pub fn write_atomically(folder: &Path, name: &str, parts: [&[u8]; 2]) -> io::Result<()> {
    // Process ids repeat across hosts and containers, so only chance keeps two writers' drafts apart.
    let draft = folder.join(format!("{:016x}.draft", getrandom::u64().map_err(io::Error::other)?));
    let mut file = File::create_new(&draft)?;
    let written = parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.sync_all());
    drop(file);
    if let Err(error) = written.and_then(|()| fs::rename(&draft, folder.join(name))) {
        // The disk may be full. If this fails too, the draft goes when its checkpoint is pruned.
        let _ = fs::remove_file(&draft);
        return Err(error);
    }
    sync_folder(folder)
}

/// Makes the folder unless it is there. Its parent has to exist.
pub fn make_folder(folder: &Path) -> io::Result<()> {
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => Err(error),
        // Even if another process made it, that one may not have synced it yet.
        _ => folder.parent().map_or(Ok(()), sync_folder),
    }
}

/// A new name lasts through a power cut only once its folder is on disk. Windows cannot open a folder for that.
fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// The sorted names in `folder`. Those that are not text are nothing of ours.
pub fn list(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}

pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
