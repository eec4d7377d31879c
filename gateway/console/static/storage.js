// Conversations in IndexedDB, which has room for pictures, and news of changes for the other tabs.
//
// A record is one field of one conversation. A write puts only the fields that changed and reads nothing first, so
// no tab can undo another's work with a stale copy, and a write that starts as the page closes still ends.

const STORE = "fields";
const tabs = new BroadcastChannel("baton.conversations");

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("baton", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore(STORE, { keyPath: ["id", "name"] }).createIndex("name", "name");
  };
  request.onsuccess = () => {
    request.result.onversionchange = () => request.result.close(); // or this tab would block a later release's
    resolve(request.result);
  };
  request.onerror = () => reject(request.error);
});

/** Resolves to the result of the request that `action` returns, once it is committed. */
async function transact(mode, action) {
  const transaction = (await database).transaction(STORE, mode);
  const request = action(transaction.objectStore(STORE));
  transaction.commit();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const fieldsOf = (id) => IDBKeyRange.bound([id], [id, []]); // an array sorts after every string

export const readConversation = (id) => transact("readonly", (store) => store.getAll(fieldsOf(id)));
export const readField = (name) => transact("readonly", (store) => store.index("name").getAll(name));

export function write(id, changes) {
  tabs.postMessage({ id, changes });
  return transact("readwrite", (store) => {
    for (const [name, value] of Object.entries(changes)) store.put({ id, name, value });
  });
}

export function erase(id) {
  tabs.postMessage({ id, changes: null });
  return transact("readwrite", (store) => store.delete(fieldsOf(id)));
}

/** `listener` gets a conversation's id and its changed fields, or null for them if it was deleted. */
export function onOtherTab(listener) {
  tabs.onmessage = ({ data }) => listener(data.id, data.changes);
}
