//! The directory store: what it keeps, what it refuses, and several users at once.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use taskwire::harness::{Damage, DirectoryStore, Store, StoreError};
use tempfile::TempDir;

fn fresh() -> (TempDir, DirectoryStore) {
    let root = tempfile::tempdir().unwrap();
    let store = DirectoryStore::open(&root).unwrap();
    (root, store)
}

fn committed(store: &DirectoryStore, checkpoint: u64, tasks: &[&str]) {
    for task in tasks {
        store.save(checkpoint, task, format!("{task} at {checkpoint}").as_bytes()).unwrap();
    }
    store.commit(checkpoint).unwrap();
}

#[track_caller]
fn assert_loads(store: &DirectoryStore, checkpoint: u64, task: &str) {
    assert_eq!(store.load(checkpoint, task).unwrap(), Some(format!("{task} at {checkpoint}").into_bytes()));
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// Every file in the checkpoints' folders, by its path below `root`.
fn files(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = entries(root).flat_map(|folder| entries(&folder));
    files.map(|file| (file.strip_prefix(root).unwrap().into(), fs::read(&file).unwrap())).collect()
}

fn file(root: &TempDir, checkpoint: u64, prefix: &str) -> PathBuf {
    let folder = root.path().join(format!("checkpoint-{checkpoint:020}"));
    let mut files = entries(&if folder.exists() { folder } else { folder.with_extension("draft") });
    files.find(|path| path.file_name().unwrap().to_str().unwrap().starts_with(prefix)).unwrap()
}

/// What is wrong with `file`, which the error has to name.
#[track_caller]
fn damage<T: std::fmt::Debug>(outcome: Result<T, StoreError>, file: &Path) -> Damage {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(&format!("{file:?}")), "{error}");
    let StoreError::Damaged { damage, .. } = error else { panic!("{error}") };
    damage
}

#[test]
fn a_checkpoint_counts_once_it_is_committed_and_then_never_changes() {
    let (_root, store) = fresh();
    store.save(9, "a", b"from a failed attempt").unwrap();
    assert_eq!(store.latest().unwrap(), None);
    assert!(matches!(store.load(9, "a"), Err(StoreError::NotCommitted(9))));

    committed(&store, 9, &["a", "b"]);
    committed(&store, 3, &[]);
    store.save(10, "a", b"incomplete").unwrap();
    assert!(matches!(store.save(9, "a", b"late"), Err(StoreError::AlreadyCommitted(9))));
    store.commit(9).unwrap();
    assert_eq!((store.latest().unwrap(), store.load(9, "c").unwrap()), (Some(9), None));
    assert_loads(&store, 9, "a");

    committed(&store, u64::MAX, &["a"]);
    assert_eq!(store.latest().unwrap(), Some(u64::MAX));
}

#[test]
fn pruning_spares_the_latest_commit_what_follows_it_and_strangers_files() {
    let (root, store) = fresh();
    let left = || entries(root.path()).count();
    store.save(1, "a", b"never committed").unwrap();
    store.prune(u64::MAX).unwrap();
    assert_eq!(left(), 1);

    (2..=4).for_each(|checkpoint| committed(&store, checkpoint, &["a"]));
    store.save(5, "a", b"a at 5").unwrap();
    fs::create_dir(root.path().join("checkpoint-1")).unwrap();
    for litter in ["0123456789abcdef.draft", "._a.state"] {
        fs::write(file(&root, 5, "a").with_file_name(litter), "litter").unwrap();
    }
    store.prune(3).unwrap();
    assert!(matches!(store.load(2, "a"), Err(StoreError::NotCommitted(2))));
    assert_loads(&store, 3, "a");
    store.prune(u64::MAX).unwrap();
    assert_eq!(left(), 3);
    store.commit(5).unwrap();
    (4..=5).for_each(|checkpoint| assert_loads(&store, checkpoint, "a"));
}

#[test]
fn a_task_may_have_any_name() {
    let (root, store) = fresh();
    let long = ["語".repeat(500) + "a", "語".repeat(500) + "b"];
    let names = ["", ".", "../../up", "a/b", "a\\b", "a_b", "A_B", "commit", "NUL", "a\0\n", &long[0], &long[1]];
    committed(&store, 1, &names);
    names.iter().for_each(|name| assert_loads(&store, 1, name));
    let files = files(root.path());
    let lower_case: BTreeMap<_, _> = files.keys().map(|path| (path.to_str().unwrap().to_lowercase(), ())).collect();
    assert_eq!(lower_case.len(), names.len() + 1);
}

#[test]
fn every_cut_and_every_changed_byte_is_refused_by_the_files_name() {
    let (root, store) = fresh();
    (1..=2).for_each(|checkpoint| committed(&store, checkpoint, &["a"]));
    for prefix in ["a-", "commit"] {
        let path = file(&root, 2, prefix);
        let clean = fs::read(&path).unwrap();
        let restore = |bytes: &[u8]| {
            fs::write(&path, bytes).unwrap();
            store.latest().and_then(|latest| store.load(latest.unwrap(), "a"))
        };
        for at in 0..clean.len() {
            assert_eq!(damage(restore(&clean[..at]), &path), Damage::CutShort);
            let mut changed = clean.clone();
            changed[at] ^= 1;
            match restore(&changed) {
                Err(StoreError::NewerVersion { path: named, .. }) => assert!((9..12).contains(&at) && named == path),
                other => assert!(matches!(damage(other, &path), Damage::Corrupt | Damage::CutShort)),
            }
        }
        assert_eq!(damage(restore(&[&clean[..], b"\n"].concat()), &path), Damage::Corrupt);
        let newer = restore(b"\xfftwstate\x02\0\0\0").unwrap_err().to_string();
        assert!(newer.contains(&format!("{path:?} has format version 2")), "{newer}");
        restore(&clean).unwrap();
    }
}

#[test]
fn a_file_that_is_missing_misplaced_or_replaced_is_refused_by_its_name() {
    let (root, store) = fresh();
    store.save(2, "a", b"from a failed attempt").unwrap();
    let stale = fs::read(file(&root, 2, "a-")).unwrap();
    (1..=2).for_each(|checkpoint| committed(&store, checkpoint, &["a", "b"]));
    let path = file(&root, 2, "a-");

    for other in [file(&root, 1, "a-"), file(&root, 2, "b-"), file(&root, 2, "commit")] {
        fs::copy(other, &path).unwrap();
        assert_eq!(damage(store.load(2, "a"), &path), Damage::Misplaced);
    }
    fs::write(&path, stale).unwrap();
    assert_eq!(damage(store.load(2, "a"), &path), Damage::Replaced);
    fs::remove_file(&path).unwrap();
    store.commit(2).unwrap();
    assert_eq!(damage(store.load(2, "a"), &path), Damage::Missing);

    let commit = file(&root, 2, "commit");
    for other in [file(&root, 1, "commit"), file(&root, 2, "b-")] {
        fs::copy(other, &commit).unwrap();
        assert_eq!(damage(store.latest(), &commit), Damage::Misplaced);
        assert_eq!(damage(store.prune(2), &commit), Damage::Misplaced);
    }
    fs::remove_dir_all(commit.parent().unwrap()).unwrap();
    assert_eq!(store.latest().unwrap(), Some(1));
    assert_loads(&store, 1, "a");
}

#[test]
fn a_store_whose_commit_file_is_missing_is_not_an_empty_one() {
    let (root, store) = fresh();
    committed(&store, 1, &["a"]);
    store.save(2, "a", b"incomplete").unwrap();
    let commit = file(&root, 1, "commit");
    fs::remove_file(&commit).unwrap();
    assert_eq!(damage(store.latest(), &commit), Damage::Missing);
    fs::remove_dir_all(commit.parent().unwrap()).unwrap();
    assert_eq!(store.latest().unwrap(), None);
}

#[test]
fn a_save_deletes_what_killed_writers_of_that_state_have_left() {
    let (root, store) = fresh();
    ["a", "b"].iter().for_each(|task| store.save(1, task, b"old").unwrap());
    let drafts = ["a-", "b-"].map(|prefix| file(&root, 1, prefix).with_extension("0123456789abcdef.draft"));
    drafts.iter().for_each(|draft| fs::write(draft, "half of it").unwrap());
    store.save(1, "a", b"new").unwrap();
    assert_eq!(drafts.map(|draft| draft.exists()), [false, true]);
}

#[test]
fn a_commit_that_was_cut_off_can_be_repeated() {
    let (root, store) = fresh();
    store.save(1, "a", b"a at 1").unwrap();
    let draft = entries(root.path()).next().unwrap();
    fs::rename(&draft, draft.with_extension("0123456789abcdef.sealed")).unwrap();
    assert_eq!(store.latest().unwrap(), None);
    store.commit(1).unwrap();
    assert_loads(&store, 1, "a");
}

#[test]
fn a_save_that_races_with_the_commit_never_damages_it() {
    let (_root, store) = fresh();
    for checkpoint in 1..=20 {
        store.save(checkpoint, "a", b"first").unwrap();
        thread::scope(|scope| {
            let saves = (0..50u8).map(|round| store.save(checkpoint, "a", &[round]));
            scope.spawn(|| saves.take_while(Result::is_ok).count());
            store.commit(checkpoint).unwrap();
        });
        assert!(store.load(checkpoint, "a").unwrap().is_some());
    }
}

#[test]
fn a_rename_that_is_under_way_at_the_commit_finds_nothing_to_rename() {
    let (root, store) = fresh();
    store.save(1, "a", b"first").unwrap();
    let late = file(&root, 1, "a-").with_extension("0123456789abcdef.draft");
    fs::write(&late, "another state").unwrap();
    store.commit(1).unwrap();
    // The kernel has found the folder already, so its new name does not stop the rename.
    let state = file(&root, 1, "a-");
    let renamed = fs::rename(state.with_file_name(late.file_name().unwrap()), &state);
    assert_eq!(renamed.map_err(|error| error.kind()), Err(std::io::ErrorKind::NotFound));
    assert_eq!(store.load(1, "a").unwrap().unwrap(), b"first");
}

#[test]
fn a_damaged_checkpoint_is_not_committed() {
    let (root, store) = fresh();
    store.save(1, "a", b"state").unwrap();
    let path = file(&root, 1, "a-");
    fs::write(&path, "some text that is longer than a header would be").unwrap();
    assert_eq!(damage(store.commit(1), &path), Damage::Corrupt);
    assert_eq!(store.latest().unwrap(), None);
}

#[test]
fn a_folder_is_made_at_first_but_one_that_has_vanished_is_not_an_empty_store() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("jobs/count");
    let store = DirectoryStore::open(&root).unwrap();
    committed(&store, 1, &["a"]);
    fs::remove_dir_all(&root).unwrap();
    assert!(matches!(store.latest(), Err(StoreError::Io { path, .. }) if path == root));
    assert!(matches!(store.save(2, "a", b""), Err(StoreError::Io { .. })));
    fs::write(&root, "a file").unwrap();
    assert!(matches!(DirectoryStore::open(&root), Err(StoreError::Io { path, .. }) if path == root));
}

/// The handles share nothing but the folder, as those of several processes do.
#[test]
fn readers_and_pruners_always_find_a_whole_checkpoint_while_others_write() {
    const LAST: u64 = 60;
    let (root, store) = fresh();
    committed(&store, 1, &["a", "b"]);
    let done = AtomicU64::new(1);
    let open = || DirectoryStore::open(&root).unwrap();
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for checkpoint in 2..=LAST {
                thread::scope(|scope| {
                    for task in ["a", "b", "b"] {
                        let state = format!("{task} at {checkpoint}");
                        scope.spawn(move || open().save(checkpoint, task, state.as_bytes()).unwrap());
                    }
                });
                store.commit(checkpoint).unwrap();
                done.store(checkpoint, SeqCst);
                store.prune(checkpoint).unwrap();
            }
        });
        let store = open();
        while !writer.is_finished() {
            let at_least = done.load(SeqCst);
            let latest = store.latest().unwrap().unwrap();
            assert!(latest >= at_least);
            match store.load(latest, "b") {
                Err(StoreError::NotCommitted(_)) => assert!(store.latest().unwrap() > Some(latest)),
                state => assert_eq!(state.unwrap(), Some(format!("b at {latest}").into_bytes())),
            }
            store.prune(latest).unwrap();
        }
    });
    assert_eq!((store.latest().unwrap(), files(root.path()).len()), (Some(LAST), 3));
}

/// Users have stored such files, so the sample is never rewritten. A new version gets a sample of its own.
#[test]
fn the_sample_of_version_1_opens_and_its_files_are_those_written_today() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/harness/store-v1");
    let (pinned, (root, store)) = (DirectoryStore::open(&sample).unwrap(), fresh());
    assert_eq!(pinned.latest().unwrap(), Some(7));
    for (task, state) in [("count[0]", "apples 3"), ("größe[1]", "")] {
        assert_eq!(pinned.load(7, task).unwrap(), Some(state.into()));
        store.save(7, task, state.as_bytes()).unwrap();
    }
    store.commit(7).unwrap();
    store.save(8, "count[0]", b"apples 4").unwrap();
    // Only the name of a draft's folder has changed.
    let draft = entries(root.path()).find(|folder| folder.extension().is_some()).unwrap();
    fs::rename(&draft, draft.with_extension("")).unwrap();
    assert_eq!(files(root.path()), files(&sample));

    committed(&store, 8, &["other"]);
    assert_eq!((store.latest().unwrap(), store.load(8, "count[0]").unwrap()), (Some(8), None));
}
