import { typed } from './client.js';

export type Part = [name: string, content: string, filename?: string];

/** A multipart body, written by hand so that thousands of parts cost little. */
export function formOf(parts: Part[]) {
  const texts = parts.map(
    ([name, content, filename]) =>
      `--b\r\nContent-Disposition: form-data; name="${name}"${filename ? `; filename="${filename}"` : ''}\r\n\r\n${content}\r\n`,
  );
  return typed('multipart/form-data; boundary=b', `${texts.join('')}--b--\r\n`);
}

/** A form of this many files. */
export const files = (length: number, last = 'last') =>
  formOf(Array.from({ length }, (_, at): Part => ['f', at === length - 1 ? last : `${at}`, 'a']));
