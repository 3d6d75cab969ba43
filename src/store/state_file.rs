//! Small state files: versioned, checksummed and replaced atomically.
//!
//! The first line is `binrelay KIND VERSION CRC32`; the rest is JSON, which the checksum covers.

use std::fs;
use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use super::disk::create_directory;
use super::disk::{self, DiskFile};
use super::{StoreError, WithPath};

pub(crate) trait StateFile: Serialize + DeserializeOwned {
    const KIND: &str;
    const VERSION: u32;
}

/// `None` if the file does not exist.
pub(crate) fn load<T: StateFile>(path: &Path) -> Result<Option<T>, StoreError> {
    read(path)?.map(|bytes| decode(path, &bytes)).transpose()
}

pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some).at(path),
    }
}

pub(crate) fn decode<T: StateFile>(path: &Path, bytes: &[u8]) -> Result<T, StoreError> {
    let damaged = |cause: String| StoreError::DamagedState {
        path: path.to_owned(),
        cause,
    };
    let (header, body) = bytes.split_at(memchr::memchr(b'\n', bytes).map_or(0, |end| end + 1));
    let header = String::from_utf8_lossy(header);
    let mut fields = header.split_whitespace();
    let version = (fields.next() == Some("binrelay") && fields.next() == Some(T::KIND))
        .then(|| fields.next()?.parse::<u32>().ok())
        .flatten()
        .ok_or_else(|| damaged(format!("it does not start as a `{}` file does", T::KIND)))?;
    if version > T::VERSION {
        let path = path.to_owned();
        return Err(StoreError::NewerFormat {
            path,
            found: version,
            known: T::VERSION,
        });
    }
    if fields.next() != Some(&format!("{:08x}", crc32fast::hash(body))) {
        return Err(damaged("its checksum does not match".into()));
    }
    serde_json::from_slice(body).map_err(|error| damaged(error.to_string()))
}

pub(crate) fn save<T: StateFile>(path: &Path, state: &T) -> Result<(), StoreError> {
    replace(path, &encode(path, state)?)
}

/// Two lines.
pub(crate) fn encode<T: StateFile>(path: &Path, state: &T) -> Result<Vec<u8>, StoreError> {
    let mut body = serde_json::to_vec(state)
        .map_err(io::Error::other)
        .at(path)?;
    body.push(b'\n');
    let header = format!(
        "binrelay {} {} {:08x}\n",
        T::KIND,
        T::VERSION,
        crc32fast::hash(&body)
    );
    Ok([header.as_bytes(), &body].concat())
}

/// After a crash the file has either its old contents or `bytes`.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<(), StoreError> {
    swap_in(path, |file| file.write_at(bytes, 0))?;
    disk::sync_parent(path)
}

/// Puts what `write` writes in the file's place, which is durable once its directory is synced.
pub(super) fn swap_in<T>(
    path: &Path,
    write: impl FnOnce(&DiskFile) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let temporary = path.with_added_extension("new");
    let file = DiskFile::open(&temporary)?;
    file.set_len(0)?;
    let written = write(&file)?;
    file.sync()?;
    disk::rename(&temporary, path)?;
    Ok(written)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl StateFile for Vec<u32> {
        const KIND: &str = "numbers";
        const VERSION: u32 = 1;
    }

    #[test]
    fn damage_and_newer_versions_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state");
        assert_eq!(load::<Vec<u32>>(&path).unwrap(), None);
        save(&path, &vec![1, 2]).unwrap();
        assert_eq!(load(&path).unwrap(), Some(vec![1, 2]));

        let text = fs::read_to_string(&path).unwrap();
        for (from, to, complaint) in [
            ("[1,2]", "[1,3]", "checksum does not match"),
            ("numbers 1", "numbers 2", "format version 2"),
            (&text, "", "does not start as"),
        ] {
            fs::write(&path, text.replace(from, to)).unwrap();
            let error = load::<Vec<u32>>(&path).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
