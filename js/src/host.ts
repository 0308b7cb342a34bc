/** The little that differs between Node, Bun and browsers. */

interface Process {
  env?: Record<string, string | undefined>;
  on?(event: string, listener: () => void): void;
  getuid?(): number;
  versions?: { node?: string };
  getBuiltinModule?(name: string): unknown;
}

export type Bytes = Uint8Array<ArrayBuffer>;

const globals = globalThis as {
  process?: Process;
  Buffer?: { from(text: string): Bytes };
  document?: Document;
};

export const inBrowser = globals.document !== undefined && !globals.process?.getBuiltinModule;
/** Bun says so too. A page that only imitates `process` does not. */
export const onNode = !inBrowser && globals.process?.versions?.node !== undefined;
export const userId = () => globals.process?.getuid?.();
export const env = (name: string) => globals.process?.env?.[name]?.trim() || undefined;
/** Not an `import`, which a bundler for browsers would try to resolve. */
export const builtin = (name: string) => globals.process?.getBuiltinModule?.(name);
export const isHidden = () => inBrowser && document.visibilityState === 'hidden';

export function toBytes(text: string): Bytes {
  return onNode && globals.Buffer ? globals.Buffer.from(text) : new TextEncoder().encode(text);
}

export const totalLength = (pieces: Bytes[]) => pieces.reduce((sum, { length }) => sum + length, 0);

export function joinBytes(pieces: Bytes[]): Bytes {
  const joined = new Uint8Array(totalLength(pieces));
  let offset = 0;
  for (const piece of pieces) {
    joined.set(piece, offset);
    offset += piece.length;
  }
  return joined;
}

/** `randomUUID` is missing on pages that are not served over HTTPS. */
export function randomId(): string {
  const words = crypto.getRandomValues(new Uint32Array(4));
  return Array.from(words, (word) => word.toString(16).padStart(8, '0')).join('');
}

export type Timer = ReturnType<typeof setTimeout>;

export function startTimer(ms: number, action: () => void): Timer {
  return setTimeout(action, Math.min(ms, 2 ** 31 - 1));
}

/** A timer that does not keep the process alive. */
export function startBackgroundTimer(ms: number, action: () => void): Timer {
  const timer = startTimer(ms, action);
  (timer as { unref?(): void }).unref?.();
  return timer;
}

export interface Lifecycle {
  /** The script has nothing left to do. Work that starts now keeps it alive. */
  onIdle(): void;
  /** The process is ending, and only synchronous work still happens. */
  onExit(): void;
  /** The page may never run again. If `unloading`, it will not. */
  onHidden(unloading: boolean): void;
}

/** One set of listeners serves them all, so that many plugins raise no leak warning. */
export const lifecycleListeners = new Set<Lifecycle>();
let isListening = false;

export function addLifecycleListener(listener: Lifecycle): void {
  lifecycleListeners.add(listener);
  if (isListening) return;
  isListening = true;
  globals.process?.on?.('beforeExit', () => {
    for (const each of lifecycleListeners) each.onIdle();
  });
  globals.process?.on?.('exit', () => {
    for (const each of lifecycleListeners) each.onExit();
  });
  if (!inBrowser) return;
  document.addEventListener('visibilitychange', () => {
    if (isHidden()) for (const each of lifecycleListeners) each.onHidden(false);
  });
  addEventListener('pagehide', (event) => {
    for (const each of lifecycleListeners) each.onHidden(!event.persisted);
  });
}

const quietUntil = new Map<string, number>();

/** Says each topic at most once a minute. */
export function warn(topic: string, message: string): void {
  const now = performance.now();
  if (now < (quietUntil.get(topic) ?? 0)) return;
  quietUntil.set(topic, now + 60_000);
  console.warn(`runtrace: ${message}`);
}
