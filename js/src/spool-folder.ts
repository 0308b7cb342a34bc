/** One destination's folder in the spool. The layout and the checks are contract/spool.py's. */

import { CLAIM_FILE, JSON_SUFFIX, PROTOBUF_SUFFIX } from './contract.js';
import { env, userId } from './host.js';
import { ignoringDiskErrors, nodeModule } from './node.js';
import { pathPrefix } from './settings.js';

const GROUP_MAY_WRITE = 0o020;
const OPEN_TO_OTHERS = 0o077;
const STICKY = 0o1000;
const SET_GROUP_ID = 0o2000;

export interface SpoolFile {
  name: string;
  path: string;
  bytes: number;
  modifiedAtMs: number;
}

/** Methods throw the disk's errors, unless they say otherwise. */
export class SpoolFolder {
  readonly name: string;
  readonly path: string;
  readonly #root: string;
  readonly #isDefaultRoot: boolean;

  constructor(namedRoot: string | undefined, endpoint: URL) {
    const { resolve } = nodeModule('path');
    this.#isDefaultRoot = !namedRoot;
    this.#root = resolve(namedRoot ? expandHome(namedRoot) : defaultRoot());
    this.name = folderName(endpoint);
    this.path = resolve(this.#root, this.name);
  }

  /** Makes it if need be, and checks it. It may have been cleaned away since the last time. */
  prepare(): void {
    if (this.#isDefaultRoot) makePrivateFolder(this.#root);
    else makeSharedFolder(this.#root);
    makeSharedFolder(this.path);
  }

  isOpenToGroup(): boolean {
    return (nodeModule('fs').statSync(this.path).mode & GROUP_MAY_WRITE) !== 0;
  }

  /** The oldest first. Links and other odd entries are passed over. */
  list(): SpoolFile[] {
    this.prepare();
    const names = nodeModule('fs').readdirSync(this.path).sort();
    return names
      .filter((name) => name.endsWith(JSON_SUFFIX) || name.endsWith(PROTOBUF_SUFFIX))
      .flatMap((name) => this.find(name) ?? []);
  }

  find(name: string): SpoolFile | undefined {
    const path = `${this.path}/${name}`;
    const found = nodeModule('fs').lstatSync(path, { throwIfNoEntry: false });
    if (!found?.isFile()) return undefined;
    return { name, path, bytes: found.size, modifiedAtMs: found.mtimeMs };
  }

  /** Neither follows a link nor waits on a pipe. */
  read(name: string): string {
    const fs = nodeModule('fs');
    const { O_RDONLY, O_NOFOLLOW, O_NONBLOCK } = fs.constants;
    const descriptor = fs.openSync(`${this.path}/${name}`, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
    try {
      return fs.readFileSync(descriptor, 'utf8');
    } finally {
      fs.closeSync(descriptor);
    }
  }

  /** Whether the sidecar with this id sweeps the folder. Never throws. */
  isClaimedBy(sidecarId: string | undefined): boolean {
    return !!sidecarId && ignoringDiskErrors(() => this.read(CLAIM_FILE)) === sidecarId;
  }
}

export function folderName(endpoint: URL): string {
  const host = endpoint.hostname.toLowerCase().replace(/^\[|\]$/g, '');
  // Python's `quote` also escapes these five.
  const quoted = encodeURIComponent(host).replace(
    /[!'()*]/g,
    (character) => `%${character.charCodeAt(0).toString(16).toUpperCase()}`,
  );
  const name = `${quoted}_${endpoint.port || (endpoint.protocol === 'https:' ? 443 : 80)}`;
  const prefix = pathPrefix(endpoint);
  if (!prefix) return name;
  // One proxy may lead to several sidecars.
  const digest = nodeModule('crypto').createHash('sha256').update(prefix).digest('hex');
  return `${name}-${digest.slice(0, 16)}`;
}

/** As Python's `tempfile` chooses. `os.tmpdir` prefers TMP to TEMP, and checks neither. */
export function defaultRoot(): string {
  if (userId() === undefined) throw new Error('this system has no default folder');
  const fs = nodeModule('fs');
  const isUsable = (folder: string) => {
    fs.accessSync(folder, fs.constants.W_OK | fs.constants.X_OK);
    return fs.statSync(folder).isDirectory();
  };
  const candidates = [env('TMPDIR'), env('TEMP'), env('TMP'), '/tmp', '/var/tmp', '/usr/tmp', '.'];
  const temporary = candidates.find((each) => each && ignoringDiskErrors(() => isUsable(each)));
  if (!temporary) throw new Error('no temporary folder can be written');
  return nodeModule('path').resolve(temporary, `runtrace-spool-${userId()}`);
}

function expandHome(path: string): string {
  return path.replace(/^~(?=\/|$)/, () => nodeModule('os').homedir());
}

function makePrivateFolder(path: string): void {
  const fs = nodeModule('fs');
  const look = () => fs.lstatSync(path, { throwIfNoEntry: false });
  if (!look()) fs.mkdirSync(path, { mode: 0o700, recursive: true });
  const found = look();
  if (!found?.isDirectory() || found.uid !== userId() || found.mode & OPEN_TO_OTHERS) {
    throw new Error(`${path} is a link, another user's, or open to others`);
  }
}

/** Open to the group of the folder above it, whatever the umask, if that folder is. */
function makeSharedFolder(path: string): void {
  const fs = nodeModule('fs');
  if (fs.lstatSync(path, { throwIfNoEntry: false })) return;
  fs.mkdirSync(path, { mode: 0o700, recursive: true });
  const above = fs.statSync(nodeModule('path').dirname(path)).mode;
  if (above & GROUP_MAY_WRITE && !(above & STICKY)) {
    // This fails if another user made it at this very moment.
    ignoringDiskErrors(() => fs.chmodSync(path, 0o770 | (above & SET_GROUP_ID)));
  }
}
