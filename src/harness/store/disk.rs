//! File operations that outlast a crash, and that other processes may make at the same time.

use crate::harness::model::hash::random_seed;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

/// A name beside `path` that nobody else uses. Process ids repeat across hosts and containers, so it rests on chance.
pub fn private(path: &Path, kind: &str) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.with_file_name(format!("{}.{:016x}.{kind}", stem(&name), random_seed()))
}

fn stem(name: &str) -> &str {
    name.split_once('.').map_or(name, |(stem, _)| stem)
}

/// A crash at any moment leaves the old file or the new one, and perhaps a draft beside it.
pub fn write_atomically(folder: &Path, name: &str, parts: [&[u8]; 2]) -> io::Result<()> {
    let (path, draft) = (folder.join(name), private(&folder.join(name), "draft"));
    let mut file = File::create_new(&draft)?;
    let written = parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.sync_all());
    drop(file);
    // The disk may be full.
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))?;
    sync_folder(folder)
}

/// Deletes what other writers have begun of the file `name`, or of any. One that is still alive then fails with `NotFound`.
pub fn remove_drafts(folder: &Path, name: Option<&str>) {
    let is_meant = |draft: &str| name.is_none_or(|name| stem(draft) == stem(name));
    for draft in list(folder).iter().flatten().filter(|it| it.ends_with(".draft") && is_meant(it)) {
        _ = fs::remove_file(folder.join(draft));
    }
}

/// Makes the folder unless it is there, and says whether it has. Its parent has to exist.
pub fn make_folder(folder: &Path) -> io::Result<bool> {
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => Err(error),
        // Even if another process made it, that one may not have synced it yet.
        made => folder.parent().map_or(Ok(()), sync_folder).map(|()| made.is_ok()),
    }
}

/// It is renamed first, so that nobody finds or commits it half deleted.
pub fn remove_folder(folder: &Path) -> io::Result<()> {
    let trash = private(folder, "trash");
    if_present(fs::rename(folder, &trash).and_then(|()| fs::remove_dir_all(&trash))).map(drop)
}

/// A new name lasts through a power cut only once its folder is on disk.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    let mut options = File::options();
    // Windows opens a folder only with `FILE_FLAG_BACKUP_SEMANTICS`, and flushes only what is open for writing.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::custom_flags(options.write(true), 0x0200_0000);
    unless_unsupported(options.read(true).open(folder)?.sync_all())
}

/// Some network and user-space file systems have no sync for a folder. Windows calls that `ERROR_INVALID_FUNCTION`.
fn unless_unsupported(synced: io::Result<()>) -> io::Result<()> {
    synced.or_else(|error| match error.kind() {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => Ok(()),
        _ if cfg!(windows) && error.raw_os_error() == Some(1) => Ok(()),
        _ => Err(error),
    })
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

#[cfg(all(test, target_os = "linux"))]
#[test]
fn only_a_sync_that_the_file_system_lacks_is_forgiven() {
    // It answers `EINVAL`.
    sync_folder("/proc".as_ref()).unwrap();
    unless_unsupported(Err(io::Error::from_raw_os_error(libc::EIO))).unwrap_err();
}
