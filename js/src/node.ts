/** The parts of Node's modules that the spool uses, without depending on Node's types. */

import { type Bytes, builtin } from './host.js';

export interface FileStatus {
  mode: number;
  uid: number;
  size: number;
  mtimeMs: number;
  isFile(): boolean;
  isDirectory(): boolean;
}

interface FileSystem {
  constants: Record<'W_OK' | 'X_OK' | 'O_RDONLY' | 'O_NOFOLLOW' | 'O_NONBLOCK', number>;
  accessSync(path: string, mode: number): void;
  chmodSync(path: string, mode: number): void;
  closeSync(descriptor: number): void;
  fchmodSync(descriptor: number, mode: number): void;
  ftruncateSync(descriptor: number, size: number): void;
  lstatSync(path: string, options: { throwIfNoEntry: false }): FileStatus | undefined;
  mkdirSync(path: string, options: { mode: number; recursive: true }): void;
  openSync(path: string, flags: string | number, mode?: number): number;
  readdirSync(path: string): string[];
  readFileSync(descriptor: number, encoding: 'utf8'): string;
  statSync(path: string): FileStatus;
  unlinkSync(path: string): void;
  utimesSync(path: string, accessedSeconds: number, modifiedSeconds: number): void;
  writeSync(descriptor: number, data: Bytes, offset: 0, length: number, position: number): number;
}

interface Modules {
  fs: FileSystem;
  os: { homedir(): string };
  path: { resolve(...paths: string[]): string; dirname(path: string): string };
  crypto: { createHash(name: string): { update(text: string): { digest(as: 'hex'): string } } };
}

export function nodeModule<Name extends keyof Modules>(name: Name): Modules[Name] {
  const found = builtin(`node:${name}`);
  if (!found) throw new Error('it needs Node 20.16, 22.3 or later');
  return found as Modules[Name];
}

/** Undefined if it fails. For what the spool can do without. */
export function ignoringDiskErrors<Result>(action: () => Result): Result | undefined {
  try {
    return action();
  } catch {
    return undefined;
  }
}
